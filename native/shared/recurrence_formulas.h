// One step of an LSTM. The gates arrive before their activations.

// Gives h, before any projection, and the new c.
FORMULA_OF_MANY(lstm_cell, 2, 5, vec i, vec f, vec g, vec o, vec c) {
    results[1] = c = formula_sigmoid(f) * c + formula_sigmoid(i) * hyperbolic_tangent(g);
    results[0] = formula_sigmoid(o) * hyperbolic_tangent(c);
}

// Gives the gradients of the four gates and of the old c.
FORMULA_OF_MANY(lstm_cell_gradient, 5, 7, vec i, vec f, vec g, vec o, vec c, vec dh, vec dc) {
    i = formula_sigmoid(i), f = formula_sigmoid(f), o = formula_sigmoid(o);
    g = hyperbolic_tangent(g);
    vec squashed = hyperbolic_tangent(f * c + i * g);
    dc += formula_tanh_gradient(dh * o, squashed);
    results[0] = formula_sigmoid_gradient(dc * g, i);
    results[1] = formula_sigmoid_gradient(dc * c, f);
    results[2] = formula_tanh_gradient(dc * i, g);
    results[3] = formula_sigmoid_gradient(dh * squashed, o);
    results[4] = dc * f;
}

FORMULA(unless_ended, 3, vec steps_left, vec running, vec ended) {
    return choose(steps_left > 0, running, ended);
}
