// The softmax of attention. Hidden scores are -infinity, and a query may see no key at all.

FORMULA(biased_score, 2, vec score, vec bias) { return score + bias; }

FORMULA(kept_score, 2, vec score, vec keep) { return choose(keep != 0, score, splat(REAL_LOWEST)); }

FORMULA(causal_score, 3, vec score, vec query, vec key, vec reach) {
    return choose(key > query + reach, splat(REAL_LOWEST), score);
}

// A power far too small to count becomes 0, or else it would bring subnormal numbers into the
// products, which made sharply peaked attention 60 times slower on a Xeon.
FORMULA(attention_power, 2, vec score, vec peak) {
    const real negligible = REAL_BYTES == 4 ? -60 : -600;
    vec exponent = score - choose(peak == REAL_LOWEST, splat(0), peak);
    return decay_to(exponent, negligible);
}

FORMULA(attention_share, 2, vec part, vec total) {
    return choose(total == 0, splat(0), part / total);
}
