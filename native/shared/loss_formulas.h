// The terms of the losses, and their gradients. `share` is the weight of one term in its loss.

FORMULA_OF_MANY(sift_classes, 2, 1, vec label, vec ignored, vec ignores) {
    mask skipped = (label == ignored) & (ignores != 0);
    results[0] = choose(skipped, splat(0), label);
    results[1] = choose(skipped, splat(0), splat(1));
}

#ifndef NNC_REAL_I64

FORMULA(mse, 2, vec x, vec target) { return (x - target) * (x - target); }

FORMULA(mse_gradient, 3, vec dloss, vec x, vec target, vec share) {
    return 2 * share * dloss * (x - target);
}

FORMULA(smooth_l1, 2, vec x, vec target, vec beta) {
    vec distance = magnitude(x - target);
    return choose(distance < beta, distance * (distance / beta) / 2, distance - beta / 2);
}

FORMULA(smooth_l1_gradient, 3, vec dloss, vec x, vec target, vec share, vec beta) {
    vec d = x - target, weight = share * dloss;
    return choose(magnitude(d) < beta, weight * (d / beta), formula_abs_gradient(weight, d));
}

FORMULA(binary_crossentropy, 2, vec x, vec target, vec pos_weight) {
    vec yes = maximum(logarithm(x), splat(-100)), no = maximum(logarithm_1p(-x), splat(-100));
    return -pos_weight * target * yes - (1 - target) * no;
}

FORMULA(binary_crossentropy_gradient, 3, vec dloss, vec x, vec target, vec share, vec pos_weight) {
    vec excess = (1 - target) * x - pos_weight * target * (1 - x);
    return share * dloss * (excess / maximum(x * (1 - x), splat(1e-12)));
}

// Both binary losses are linear in the target, so their slope is the rise from 0 to 1.
FORMULA(binary_crossentropy_target_gradient, 2, vec dloss, vec x, vec share, vec pos_weight) {
    vec rise = formula_binary_crossentropy(x, splat(1), pos_weight) -
               formula_binary_crossentropy(x, splat(0), pos_weight);
    return share * dloss * rise;
}

FORMULA(sigmoid_binary_crossentropy, 2, vec x, vec target, vec pos_weight) {
    vec rounding = logarithm_1p(exponential(-magnitude(x)));
    return pos_weight * target * (formula_relu(-x) + rounding) +
           (1 - target) * (formula_relu(x) + rounding);
}

FORMULA(sigmoid_binary_crossentropy_gradient, 3, vec dloss, vec x, vec target, vec share,
        vec pos_weight) {
    vec odds = exponential(-magnitude(x));
    vec yes = choose(x < 0, odds, splat(1)), no = choose(x < 0, splat(1), odds);
    return share * dloss * (((1 - target) * yes - pos_weight * target * no) / (1 + odds));
}

FORMULA(sigmoid_binary_crossentropy_target_gradient, 2, vec dloss, vec x, vec share,
        vec pos_weight) {
    vec rounding = logarithm_1p(exponential(-magnitude(x)));
    vec rise = pos_weight * formula_relu(-x) - formula_relu(x) + (pos_weight - 1) * rounding;
    return share * dloss * rise;
}

FORMULA(class_targets, 3, vec counted, vec label, vec column, vec on, vec off) {
    return counted * choose(label == column, on, off);
}

FORMULA(categorical_crossentropy, 2, vec target, vec x) {
    return choose(target == 0, splat(0), -target * logarithm(x));
}

FORMULA(categorical_gradient, 3, vec weight, vec target, vec x) {
    return choose(target == 0, splat(0), -weight * target / x);
}

// `share` is the weight that remains on the label after label smoothing.
FORMULA(categorical_label_gradient, 2, vec weight, vec x, vec share) {
    return share * formula_categorical_crossentropy(weight, x);
}

// The logarithm is added last, since a large row maximum would round it away.
FORMULA(softmax_crossentropy, 4, vec target, vec x, vec row_max, vec log_total) {
    return choose(target == 0, splat(0), target * (row_max - x + log_total));
}

FORMULA(softmax_label_gradient, 4, vec weight, vec x, vec row_max, vec log_total, vec share) {
    return share * formula_softmax_crossentropy(weight, x, row_max, log_total);
}

FORMULA(softmax_class_gradient, 6, vec weight, vec exp_x, vec total, vec counted, vec label,
        vec column, vec on, vec off) {
    vec slope = exp_x / total - choose(label == column, on, off);
    return choose(counted == 0, splat(0), weight * slope);
}

// `ratio` is the sum of the row's targets, divided by the sum of its exponentials.
FORMULA(softmax_target_gradient, 4, vec weight, vec exp_x, vec ratio, vec target) {
    return weight * (exp_x * ratio - target);
}

#endif
