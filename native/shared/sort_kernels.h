// Sorting and top-k, on indices. For top-k, heaps first select the best k of each part of a list. A
// merge sort then orders them, with one launch for each level.

// NaN sorts as the greatest value, and ties go to the lower index.
INLINE bool sorts_before(const real *scores, int64_t a, int64_t b, bool ascending) {
    bool is_greater = scores[a] > scores[b], is_less = scores[a] < scores[b];
    if (is_greater | is_less) return is_greater != ascending;
    bool a_is_nan = is_not_a_number(scores[a]), b_is_nan = is_not_a_number(scores[b]);
    return a_is_nan == b_is_nan ? a < b : a_is_nan != ascending;
}

// Puts `entry` at or below `place`, in a heap whose root is the worst.
INLINE void sift_down(int64_t *heap, int64_t size, int64_t place, int64_t entry, const real *scores,
                      bool ascending) {
    for (int64_t child; (child = 2 * place + 1) < size; place = child) {
        child += child + 1 < size && sorts_before(scores, heap[child], heap[child + 1], ascending);
        if (sorts_before(scores, heap[child], entry, ascending)) break;
        heap[place] = heap[child];
    }
    heap[place] = entry;
}

// An item is a part of a list. The last part takes what is left over.
ITEM_KERNEL(top_k_heap, nnc_sort) {
    int64_t kept = arguments->run, parts = arguments->length / kept, count = arguments->score_count;
    int64_t first = item % parts * (count / parts);
    int64_t end = (item + 1) % parts ? first + count / parts : count;
    int64_t *heap = (int64_t *)operands[0] + item * kept;
    const real *scores = (real *)operands[1] + item / parts * count;
    for (int64_t place = kept - 1; place >= 0; place--)
        sift_down(heap, kept, place, first + place, scores, arguments->ascending);
    real worst = scores[heap[0]];
    for (int64_t entry = first + kept; entry < end; entry++) {
        if (arguments->ascending ? scores[entry] >= worst : scores[entry] <= worst) continue;
        if (sorts_before(scores, entry, heap[0], arguments->ascending))
            sift_down(heap, kept, 0, entry, scores, arguments->ascending);
        worst = scores[heap[0]];
    }
}

// An item writes one piece of the merge of two sorted runs. A binary search (merge path) finds
// where that piece starts in each run.
ITEM_KERNEL(merge_sorted_runs, nnc_sort) {
    int64_t length = arguments->length, run = arguments->run, piece = arguments->piece;
    int64_t list = item / ceil_div(length, piece), start = item % ceil_div(length, piece) * piece;
    int64_t pair = start & -(2 * run), done = start - pair;
    int64_t lefts = min64(run, length - pair), rights = min64(run, length - pair - lefts);
    const real *scores = (real *)operands[1] + list * arguments->score_count;
    const int64_t *left = (int64_t *)operands[2] + list * length + pair, *right = left + lefts;
    bool ascending = arguments->ascending;
    int64_t l = done - min64(done, rights);
    for (int64_t high = min64(done, lefts); l < high;) {
        int64_t middle = (l + high) / 2;
        if (sorts_before(scores, left[middle], right[done - middle - 1], ascending))
            l = middle + 1;
        else
            high = middle;
    }
    int64_t *merged = (int64_t *)operands[0] + list * length + pair;
    for (int64_t end = min64(done + piece, lefts + rights); done < end; done++) {
        int64_t r = done - l;
        bool takes_left =
            r == rights || (l < lefts && sorts_before(scores, left[l], right[r], ascending));
        merged[done] = left[takes_left ? l : lefts + r];
        l += takes_left;
    }
}
