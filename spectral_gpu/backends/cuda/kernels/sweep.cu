// One round of single-node moves. A warp decides a short row, and leaves a long one to a whole block.

#include "common.cuh"

constexpr int SHORT_ROW = 128;
constexpr int WINDOW = 4096;  // labels whose sums are in shared memory at a time
constexpr int STAY = -1;      // stands for the node's own label, and wins ties

struct Move {
    double gain;
    int label;
};

INLINE Move no_move() { return {__longlong_as_double(0xFFF0000000000000ULL), STAY}; }

INLINE Move better(Move a, Move b) { return b.gain > a.gain || (b.gain == a.gain && b.label < a.label) ? b : a; }

// The product is rounded by itself, so that ties fall as they do on the CPU.
INLINE Move move_to(int label, int own, double weight, double degree, const double* penalties) {
    return {weight - __dmul_rn(degree, penalties[label]), label == own ? STAY : label};
}

INLINE Move best_in_warp(Move move) {
    for (int step = 16; step; step /= 2) {
        const double gain = __shfl_xor_sync(ALL_LANES, move.gain, step);
        move = better(move, {gain, __shfl_xor_sync(ALL_LANES, move.label, step)});
    }
    return move;
}

// long_rows[0] counts the rows that follow it.
KERNEL sweep_short_rows(const i64* indptr, const int* __restrict__ indices, const real* __restrict__ data, i64 n_rows,
                        const int* __restrict__ labels, const double* degrees, const double* penalties, i64 turn,
                        i64 first_row, int* long_rows, int* out) {
    const i64 row = thread_number() / 32;
    if (row >= n_rows) return;
    const int lane = lane_number(), own = labels[row];
    const i64 begin = indptr[row], end = indptr[row + 1];
    if (lane == 0) out[row] = own;
    if (turn >= 0 && (mix(first_row + row + ((turn / 2 + 1) << 32)) ^ turn) & 1) return;
    if (end - begin > SHORT_ROW) {
        if (lane == 0) long_rows[1 + atomicAdd(long_rows, 1)] = row;
        return;
    }
    bool foreign = false;
    for (i64 entry = begin + lane; entry < end; entry += 32) foreign |= labels[indices[entry]] != own;
    if (!__any_sync(ALL_LANES, foreign)) return;

    // Each lane totals one entry's label; the position past the last entry stands for the own label.
    Move best = no_move();
    for (i64 entry = begin + lane; entry <= end; entry += 32) {
        const int label = entry < end ? labels[indices[entry]] : own;
        double weight = 0;
#pragma unroll 4
        for (i64 other = begin; other < end; ++other) {
            const real term = data[other];
            weight += labels[indices[other]] == label ? term : 0;
        }
        best = better(best, move_to(label, own, weight, degrees[row], penalties));
    }
    best = best_in_warp(best);
    if (lane == 0 && best.label != STAY) out[row] = best.label;
}

// Returns the power of two that brings the block's largest `magnitude`, times `count`, just below 2^62.
INLINE double fixed_point_scale(double magnitude, i64 count) {
    __shared__ double of_warp[WARPS];
    for (int step = 16; step; step /= 2) magnitude = max(magnitude, __shfl_xor_sync(ALL_LANES, magnitude, step));
    if (lane_number() == 0) of_warp[threadIdx.x / 32] = magnitude;
    __syncthreads();
    for (int warp = 0; warp < WARPS; ++warp) magnitude = max(magnitude, of_warp[warp]);
    const i64 exponent = (__double_as_longlong(magnitude * count) >> 52) - 1023;
    return __longlong_as_double((min(61 - exponent, (i64)1022) + 1023) << 52);
}

// Weights are added as 64-bit integers, whose sum does not depend on the order of the atomic operations.
KERNEL sweep_long_rows(const i64* indptr, const int* __restrict__ indices, const real* __restrict__ data,
                       const int* __restrict__ labels, const double* degrees, const double* penalties, i64 n_labels,
                       const int* long_rows, int* out) {
    __shared__ u64 sums[WINDOW];
    __shared__ Move of_warp[WARPS];
    for (int at = blockIdx.x; at < long_rows[0]; at += gridDim.x) {
        const int row = long_rows[1 + at], own = labels[row];
        const i64 begin = indptr[row] + threadIdx.x, end = indptr[row + 1];
        real largest = 0;
        for (i64 entry = begin; entry < end; entry += THREADS) largest = max(largest, max(data[entry], -data[entry]));
        const double scale = fixed_point_scale(largest, end - indptr[row]), unit = 1 / scale;

        Move best = no_move();
        for (i64 first = 0; first < n_labels; first += WINDOW) {
            const auto in_window = [=](int label) { return first <= label && label < first + WINDOW; };
            const auto consider = [&](int label) {
                if (!in_window(label)) return;
                best = better(best, move_to(label, own, (i64)sums[label - first] * unit, degrees[row], penalties));
            };
            for (int slot = threadIdx.x; slot < min(n_labels - first, (i64)WINDOW); slot += THREADS) sums[slot] = 0;
            __syncthreads();
            u64 to_own = 0;  // most entries have this label, and would queue for its slot
            for (i64 entry = begin; entry < end; entry += THREADS) {
                const int label = labels[indices[entry]];
                const u64 weight = __double2ll_rn(data[entry] * scale);
                if (label == own) {
                    to_own += weight;
                } else if (in_window(label)) {
                    atomicAdd(&sums[label - first], weight);
                }
            }
            for (int step = 16; step; step /= 2) to_own += __shfl_xor_sync(ALL_LANES, to_own, step);
            if (lane_number() == 0 && in_window(own)) atomicAdd(&sums[own - first], to_own);
            __syncthreads();
            consider(own);
            for (i64 entry = begin; entry < end; entry += THREADS) consider(labels[indices[entry]]);
            __syncthreads();
        }
        best = best_in_warp(best);
        if (lane_number() == 0) of_warp[threadIdx.x / 32] = best;
        __syncthreads();
        if (threadIdx.x == 0) {
            for (int warp = 1; warp < WARPS; ++warp) best = better(best, of_warp[warp]);
            if (best.label != STAY) out[row] = best.label;
        }
    }
}
