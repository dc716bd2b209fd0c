// The softmax of attention. Masked scores are -infinity, and a query may see no key at all.

FORMULA(biased_score, 2, vec score, vec bias) { return score + bias; }

// These two also serve the gradients of the scores, with a `fill` of 0.
FORMULA(kept_score, 2, vec score, vec keep, vec fill) { return choose(keep != 0, score, fill); }

FORMULA(causal_score, 3, vec score, vec query, vec key, vec causal_offset, vec fill) {
    return choose(key > query + causal_offset, fill, score);
}

// An exponential that is far too small to matter is flushed to 0. Otherwise it would bring
// subnormal numbers into the products, which made sharply peaked attention 60 times slower on a
// Xeon.
enum { NEGLIGIBLE_SCORE = REAL_BYTES == 4 ? -60 : -600 };

FORMULA(attention_exp, 2, vec score, vec row_max) {
    vec exponent = score - choose(row_max == REAL_LOWEST, splat(0), row_max);
    return exp_nonpositive_above(exponent, NEGLIGIBLE_SCORE);
}

// A row maximum of NaN or +infinity would make the whole softmax NaN. Here it makes every
// exponential 0.
FORMULA(guarded_attention_exp, 2, vec score, vec row_max) {
    return choose(row_max < REAL_HIGHEST, formula_attention_exp(score, row_max), splat(0));
}

FORMULA(attention_normalize, 2, vec part, vec total) {
    return choose(total == 0, splat(0), part / total);
}

// Weights of zero still pass on a NaN among the values, as they do in decomposed attention.
FORMULA(guarded_attention_normalize, 2, vec part, vec total) {
    return choose(total > 0, part / total, part - part);
}
