// A sum over each row of a sparse matrix, in a fixed order, that stays balanced when a few rows are very long.
//
// The entries are cut into segments of equal length. A row that holds no whole segment is summed by its own threads.
// In a longer row each segment has threads of its own, and the last of them to finish adds up the row. There are
// `n_parts` threads to a row or a segment, one for each part of the result.

constexpr int SEGMENT = 256;

// The leading parameters of a kernel that calls sum_rows. For each segment and part, `partials` has 16 bytes and
// `arrivals` a counter, which is zero before and after.
#define ROW_PARAMETERS const i64* indptr, i64 n_rows, i64 n_parts, i64* partials, int* arrivals, i64 n_segments
#define ROW_ARGUMENTS indptr, n_rows, n_parts, partials, arrivals, n_segments

template <class Sum, class Term>
INLINE void add_terms(Sum& sum, i64 begin, i64 end, Term term) {
#pragma unroll 4
    for (i64 at = begin; at < end; ++at) sum += term(at);
}

// terms(row, part) gives a function from an entry to its term, and finish(row, part, sum) stores a result.
template <class Sum, class Terms, class Finish>
INLINE void sum_rows(ROW_PARAMETERS, Terms terms, Finish finish) {
    static_assert(sizeof(Sum) <= 16, "the launcher allots 16 bytes to a partial sum");
    const i64 item = thread_number() / n_parts, part = thread_number() % n_parts;
    const bool is_segment = item < n_segments;
    const i64 row = is_segment ? range_holding(indptr, n_rows, item * SEGMENT) : item - n_segments;
    if (row >= n_rows) return;
    const i64 begin = indptr[row], end = indptr[row + 1];
    const i64 first_segment = (begin + SEGMENT - 1) / SEGMENT, end_segment = end / SEGMENT;
    if (is_segment ? item >= end_segment : first_segment < end_segment) return;

    const auto term = terms(row, part);
    Sum sum = {};
    add_terms(sum, is_segment ? item * SEGMENT : begin, is_segment ? (item + 1) * SEGMENT : end, term);
    if (is_segment) {
        Sum* segment_sums = (Sum*)partials + part;
        int* arrived = arrivals + first_segment * n_parts + part;
        segment_sums[item * n_parts] = sum;
        __threadfence();
        if (atomicAdd(arrived, 1) < end_segment - first_segment - 1) return;
        __threadfence();
        *arrived = 0;
        sum = {};
        add_terms(sum, begin, first_segment * SEGMENT, term);
        add_terms(sum, first_segment, end_segment, [&](i64 segment) { return segment_sums[segment * n_parts]; });
        add_terms(sum, end_segment * SEGMENT, end, term);
    }
    finish(row, part, sum);
}
