// Activation functions and their gradients.

FORMULA(relu, 1, vec x) { return choose(x < 0, splat(0), x); }

FORMULA(relu_gradient, 2, vec dy, vec y) { return choose(y > 0, dy, splat(0)); }

FORMULA(leaky_relu, 1, vec x, vec slope) { return choose(x > 0, x, slope * x); }

FORMULA(leaky_relu_gradient, 2, vec dy, vec y, vec slope) { return choose(y > 0, dy, slope * dy); }

FORMULA(tanh, 1, vec x) { return hyperbolic_tangent(x); }

FORMULA(tanh_gradient, 2, vec dy, vec y) { return dy * ((1 - y) * (1 + y)); }

// Within 4 units in the last place, however small the result.
FORMULA(sigmoid, 1, vec x) {
    vec odds = exponential(-magnitude(x));
    return choose(x < 0, odds, splat(1)) / (1 + odds);
}

FORMULA(sigmoid_gradient, 2, vec dy, vec y) { return dy * (y * (1 - y)); }

// The derivative of x·sigmoid(logit). `stretch` is x times the derivative of the logit.
INLINE vec gated_slope(vec logit, vec stretch) {
    vec odds = exponential(-magnitude(logit)), larger = 1 / (1 + odds), smaller = odds * larger;
    return multiply_add(stretch, larger * smaller, choose(logit < 0, smaller, larger));
}

FORMULA(swish, 1, vec x) { return x * formula_sigmoid(x); }

FORMULA(swish_gradient, 2, vec dy, vec x) { return dy * gated_slope(x, x); }

FORMULA(gelu, 1, vec x) { return x * normal_distribution(x); }

FORMULA(gelu_gradient, 2, vec dy, vec x) {
    vec density = (real)0.39894228040143267794 * gaussian(x); // 1/√(2π)
    return dy * multiply_add(x, density, normal_distribution(x));
}

// √(8/π)·(x + weight·0.044715x³). ½(1 + tanh(u)) is sigmoid(2u), which does not cancel.
INLINE vec gelu_cubic(vec x, int weight) {
    const double root = 1.59576912160573071176;
    return x * multiply_add(x * x, splat((real)(weight * 0.044715 * root)), splat((real)root));
}

FORMULA(gelu_tanh, 1, vec x) { return x * formula_sigmoid(gelu_cubic(x, 1)); }

FORMULA(gelu_tanh_gradient, 2, vec dy, vec x) {
    x = formula_clamp(x, splat(-40),
                      splat(40)); // further out the slope is constant, and x³ may overflow
    return dy * gated_slope(gelu_cubic(x, 1), gelu_cubic(x, 3));
}

FORMULA(hard_sigmoid, 1, vec x, vec alpha, vec beta) {
    return formula_clamp(multiply_add(alpha, x, beta), splat(0), splat(1));
}

FORMULA(hard_sigmoid_gradient, 2, vec dy, vec x, vec alpha, vec beta) {
    vec line = multiply_add(alpha, x, beta);
    return choose((line > 0) & (line < 1), alpha * dy, splat(0));
}

FORMULA(hard_swish, 1, vec x) {
    return x * (formula_clamp(x + 3, splat(0), splat(6)) * (real)(1.0 / 6));
}

FORMULA(hard_swish_gradient, 2, vec dy, vec x) {
    return choose(x <= -3, splat(0), choose(x >= 3, dy, dy * ((x + (real)1.5) / 3)));
}

// Within 3 units in the last place, near 0 too.
FORMULA(elu, 1, vec x, vec alpha) { return choose(x > 0, x, alpha * exponential_m1(x)); }

FORMULA(elu_gradient, 2, vec dy, vec x, vec alpha) {
    return choose(x > 0, dy, dy * (alpha * exponential(x)));
}

// Within 4 units in the last place, however small the result.
FORMULA(softplus, 1, vec x) { return formula_relu(x) + logarithm_1p(exponential(-magnitude(x))); }

FORMULA(softplus_gradient, 2, vec dy, vec x) { return dy * formula_sigmoid(x); }

// Within 6 units in the last place. tanh(softplus(x)) is n/(n + 2), where n = e^x·(e^x + 2).
FORMULA(mish, 1, vec x) {
    vec odds = exponential(minimum(x, splat(40))), n = odds * (odds + 2);
    return x * (n / (n + 2));
}

FORMULA(mish_gradient, 2, vec dy, vec x) {
    x = minimum(x, splat(40)); // above 40 the slope is 1, and n may overflow
    vec odds = exponential(x), n = odds * (odds + 2);
    return dy * ((n + x * (4 * odds * (odds + 1) / (n + 2))) / (n + 2));
}
