// The softmax of attention. Hidden scores are -infinity, and a query may see no key at all.

FORMULA(biased_score, 2, vec score, vec bias) { return score + bias; }

// These two also serve the gradients of the scores, with a `fill` of 0.
FORMULA(kept_score, 2, vec score, vec keep, vec fill) { return choose(keep != 0, score, fill); }

FORMULA(causal_score, 3, vec score, vec query, vec key, vec reach, vec fill) {
    return choose(key > query + reach, fill, score);
}

// A power far too small to count becomes 0, or else it would bring subnormal numbers into the
// products, which made sharply peaked attention 60 times slower on a Xeon.
FORMULA(attention_power, 2, vec score, vec peak) {
    const real negligible = REAL_BYTES == 4 ? -60 : -600;
    vec exponent = score - choose(peak == REAL_LOWEST, splat(0), peak);
    return decay_to(exponent, negligible);
}

// A peak of NaN or +infinity would make the whole softmax NaN. Here it makes all powers 0.
FORMULA(guarded_attention_power, 2, vec score, vec peak) {
    return choose(peak < REAL_HIGHEST, formula_attention_power(score, peak), splat(0));
}

FORMULA(attention_share, 2, vec part, vec total) {
    return choose(total == 0, splat(0), part / total);
}

// Weights of zero still pass on a NaN among the values, as in a model that spells attention out.
FORMULA(guarded_attention_share, 2, vec part, vec total) {
    return choose(total > 0, part / total, part - part);
}
