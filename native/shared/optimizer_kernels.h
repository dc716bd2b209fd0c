// Computes, in double, the factors of an optimiser's formula that change from step to step.

typedef struct {
    real gain;         // on the gradient
    real rate;         // the learning rate
    real undamped;     // the share of the gradient that joins the momentum
    real m_correction; // the bias correction of m
    real v_correction; // the bias correction of the square root of v
    real pace;         // rate · m_boost
    real shrink;       // what decoupled decay leaves of the weights
} step_factors;

// 1 - beta^step, without the cancellation.
INLINE double bias_at(double step, double beta) { return beta ? -expm1(step * log(beta)) : 1; }

ITEM_KERNEL(derive_step_factors, nnc_step_settings) {
    const double *given = (const double *)operands[1];
    const double *controls = given ? given : arguments->controls;
    int64_t stride = given ? arguments->controls_stride : 1;
    double step = controls[0], rate = controls[stride], factor = controls[2 * stride];
    double m_correction = 1 / bias_at(step, arguments->beta1);

    step_factors *factors = (step_factors *)operands[0] + item;
    factors->gain = (real)(arguments->scale * factor);
    factors->rate = (real)rate;
    factors->undamped = (real)(given && step == 1 ? 1 : 1 - arguments->dampening);
    factors->m_correction = (real)m_correction;
    factors->v_correction = (real)(1 / sqrt(bias_at(step, arguments->beta2)));
    factors->pace = (real)(rate * m_correction);
    factors->shrink = (real)(1 - rate * arguments->decay);
}
