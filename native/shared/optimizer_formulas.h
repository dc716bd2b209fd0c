// The optimisers' formulas. Their inputs of rank 0 are described in optimizer_kernels.h.

// A weight decay of 0 adds nothing, even if x is infinite.
INLINE vec with_decay(vec value, vec x, vec decay) {
    return choose(decay == 0, value, value + decay * x);
}

// An exponential moving average. `fresh` is 1 - beta, passed separately because float32 would
// compute it badly from a beta near 1.
INLINE vec moving_average(vec old, vec value, vec beta, vec fresh) {
    return beta * old + fresh * value;
}

INLINE vec moving_average_of_square(vec old, vec value, vec beta, vec fresh) {
    return beta * old + fresh * value * value;
}

INLINE vec adam_ratio(vec m, vec v, vec v_correction, vec epsilon) {
    return m / (square_root(v) * v_correction + epsilon);
}

FORMULA(descend, 3, vec x, vec direction, vec rate) { return x - rate * direction; }

FORMULA(sgd, 4, vec g, vec x, vec gain, vec rate, vec decay) {
    return x - rate * with_decay(gain * g, x, decay);
}

FORMULA_OF_MANY(momentum_sgd, 2, 6, vec g, vec x, vec m, vec gain, vec rate, vec undamped,
                vec decay, vec momentum, vec nesterov) {
    g = with_decay(gain * g, x, decay);
    results[1] = m = moving_average(m, g, momentum, undamped);
    results[0] = x - rate * choose(nesterov == 0, m, g + momentum * m);
}

FORMULA_OF_MANY(adam, 3, 8, vec g, vec x, vec m, vec v, vec gain, vec pace, vec v_correction,
                vec shrink, vec decay, vec beta1, vec fresh1, vec beta2, vec fresh2, vec epsilon) {
    g = with_decay(gain * g, x, decay);
    results[1] = m = moving_average(m, g, beta1, fresh1);
    results[2] = v = moving_average_of_square(v, g, beta2, fresh2);
    results[0] = shrink * x - pace * adam_ratio(m, v, v_correction, epsilon);
}

FORMULA_OF_MANY(amsgrad, 4, 8, vec g, vec x, vec m, vec v, vec vmax, vec gain, vec pace,
                vec v_correction, vec decay, vec beta1, vec fresh1, vec beta2, vec fresh2,
                vec epsilon) {
    formula_adam(results, g, x, m, v, gain, pace, v_correction, splat(1), decay, beta1, fresh1,
                 beta2, fresh2, epsilon);
    results[3] = maximum(vmax, results[2]);
    results[0] = x - pace * adam_ratio(results[1], results[3], v_correction, epsilon);
}

FORMULA_OF_MANY(lamb_direction, 3, 7, vec g, vec x, vec m, vec v, vec gain, vec m_correction,
                vec v_correction, vec decay, vec beta1, vec fresh1, vec beta2, vec fresh2,
                vec epsilon) {
    results[1] = m = moving_average(m, gain * g, beta1, fresh1);
    results[2] = v = moving_average_of_square(v, gain * g, beta2, fresh2);
    results[0] = with_decay(m_correction * adam_ratio(m, v, v_correction, epsilon), x, decay);
}

FORMULA(trusted_rate, 3, vec x_norm, vec direction_norm, vec rate) {
    return choose((x_norm == 0) | (direction_norm == 0), rate, rate * (x_norm / direction_norm));
}

FORMULA_OF_MANY(rmsprop, 3, 6, vec g, vec x, vec m, vec v, vec gain, vec rate, vec decay, vec alpha,
                vec fresh, vec momentum, vec epsilon) {
    g = with_decay(gain * g, x, decay);
    results[2] = v = moving_average_of_square(v, g, alpha, fresh);
    results[1] = m = momentum * m + g / (square_root(v) + epsilon);
    results[0] = x - rate * m;
}
