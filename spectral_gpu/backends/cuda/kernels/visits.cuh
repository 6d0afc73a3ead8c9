// A visit is one query's probe of one inverted list, and its rank is the probe's place among the query's probes.
//
// Visits are grouped so that those to one list can share its points. The first `n_exact` ranks, which scan.cu takes
// one at a time, are ordered by rank and then by list. The others, which screen.cu takes all at once, follow by list
// and then by rank.

// `count` visits to one list, from `first` on. There are none if the count is not positive.
struct Tile {
    i64 list, first;
    int count;
};

// Returns a tile of up to SIZE visits, given that those to list c start at visit_starts[c * step].
// The tiles of list c are numbered from c + (the visits before it) / SIZE, which leaves room for all without a table.
template <int SIZE>
INLINE Tile find_tile(const i64* visit_starts, i64 step, i64 n_lists, i64 number) {
    const auto first_tile = [=](i64 list) { return list + (visit_starts[list * step] - visit_starts[0]) / SIZE; };
    const i64 list = last_at_most(first_tile, n_lists - 1, number);
    const i64 first = visit_starts[list * step] + (number - first_tile(list)) * SIZE;
    return {list, first, (int)max(min(visit_starts[(list + 1) * step] - first, (i64)SIZE), (i64)0)};
}
