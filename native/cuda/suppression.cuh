// Non-maximum suppression of boxes that are sorted by score. Overlaps within each group of boxes
// are found in parallel, as bit masks. Then, group by group, a short serial step decides which
// boxes to keep, and a parallel step drops the later boxes that overlap those.

typedef struct {
    real left, top, right, bottom;
} box;

enum { NMS_BOXES, NMS_OVERLAPS, NMS_DROPPED, NMS_ORDER, NMS_INDICES, NMS_KEPT, NMS_LATEST };

INLINE real common_length(real low, real high, real other_low, real other_high) {
    return (high < other_high ? high : other_high) - (low > other_low ? low : other_low);
}

INLINE real area_of(box a) { return (a.right - a.left) * (a.bottom - a.top); }

INLINE bool iou_exceeds(box a, box b, double threshold) {
    real width = common_length(a.left, a.right, b.left, b.right);
    real height = common_length(a.top, a.bottom, b.top, b.bottom);
    if ((width < height ? width : height) <= 0) return false; // one branch, and a predictable one
    return width * height / (area_of(a) + area_of(b) - width * height) > threshold;
}

// Sets a bit for each earlier box of the same group that would suppress this one.
ITEM_KERNEL(nms_overlap_masks, nnc_suppression) {
    int64_t earlier = item % arguments->length % NNC_NMS_GROUP;
    const box *group = (box *)operands[NMS_BOXES] + item - earlier;
    uint64_t overlaps = 0;
    for (int64_t i = 0; i < earlier; i++)
        overlaps |= (uint64_t)iou_exceeds(group[i], group[earlier], arguments->threshold) << i;
    ((uint64_t *)operands[NMS_OVERLAPS])[item] = overlaps;
    operands[NMS_DROPPED][item] = 0;
}

// Decides which boxes of one group are kept. An item is a list.
ITEM_KERNEL(nms_select_group, nnc_suppression) {
    int64_t list = item * arguments->length, *latest = (int64_t *)operands[NMS_LATEST] + 2 * item;
    int64_t next = latest[0] = arguments->first ? latest[1] : list;
    uint64_t kept = 0;
    for (int64_t i = 0; i < min64(NNC_NMS_GROUP, arguments->length - arguments->first); i++) {
        int64_t at = list + arguments->first + i;
        if (operands[NMS_DROPPED][at] || ((uint64_t *)operands[NMS_OVERLAPS])[at] & kept) continue;
        kept |= (uint64_t)1 << i;
        ((int64_t *)operands[NMS_INDICES])[next] = ((int64_t *)operands[NMS_ORDER])[at];
        ((box *)operands[NMS_KEPT])[next++] = ((box *)operands[NMS_BOXES])[at];
    }
    latest[1] = next;
}

// An item is a box that comes after the group.
ITEM_KERNEL(drop_later_boxes, nnc_suppression) {
    int64_t start = arguments->first + NNC_NMS_GROUP, list = item / (arguments->length - start);
    int64_t at = item + (list + 1) * start;
    if (operands[NMS_DROPPED][at]) return;
    const int64_t *latest = (int64_t *)operands[NMS_LATEST] + 2 * list;
    box own = ((box *)operands[NMS_BOXES])[at];
    bool dropped = false;
    for (int64_t i = latest[0]; i < latest[1] && !dropped; i++)
        dropped = iou_exceeds(((box *)operands[NMS_KEPT])[i], own, arguments->threshold);
    operands[NMS_DROPPED][at] = dropped;
}
