// Connected components by lock-free union-find.
//
// A parent is never larger than its child, so whatever order the threads take, each tree ends rooted at its
// smallest node.

#include "common.cuh"

constexpr int THREAD_ENTRIES = 8;

// Shortens the path as it goes. A write may be stale, but it still names an ancestor, and never touches a root.
INLINE int find_root(volatile int* parents, int node) {
    for (int parent = parents[node]; parent != node;) {
        const int grandparent = parents[parent];
        if (grandparent != parent) parents[node] = grandparent;
        node = parent;
        parent = grandparent;
    }
    return node;
}

// Starting from each row's first entry spares most of the atomic operations.
KERNEL plant_trees(const i64* indptr, const int* indices, i64 n_rows, i64 n_nodes, int* parents) {
    const i64 node = thread_number();
    if (node >= n_nodes) return;
    const bool has_entry = node < n_rows && indptr[node] < indptr[node + 1];
    parents[node] = has_entry ? min((int)node, indices[indptr[node]]) : (int)node;
}

KERNEL join_trees(const i64* indptr, const int* indices, i64 n_rows, int* parents) {
    const i64 begin = thread_number() * THREAD_ENTRIES, end = min(begin + THREAD_ENTRIES, indptr[n_rows]);
    for (i64 entry = begin, row = -1; entry < end; ++entry) {
        if (entry >= indptr[row + 1]) row = range_holding(indptr, n_rows, entry);
        const int column = indices[entry];
        if (row <= column && column < n_rows) continue;
        int a = find_root(parents, row), b = find_root(parents, column);
        while (a != b) {
            const int low = min(a, b), high = max(a, b);
            const int found = atomicCAS(parents + high, high, low);
            if (found == high) break;
            a = find_root(parents, found);
            b = low;
        }
    }
}

KERNEL read_roots(int* parents, i64 n_nodes, int* roots) {
    const i64 node = thread_number();
    if (node < n_nodes) roots[node] = find_root(parents, node);
}
