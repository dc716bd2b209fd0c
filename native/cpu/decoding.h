// Products of floats and packed codes, as the GEMM driver calls them.
#pragma once
#include "cpu/codes.h"

#define decode_panel VARIANT(decode_panel)
#define multiply_by_codes VARIANT(multiply_by_codes)

// Writes a row of floats for each of some depths, which start at a multiple of 8.
void decode_panel(plain_tile to, const code_panel *panel, range depth);

// The microkernel for up to four rows, which decodes a whole panel in registers. The depth is whole
// words, and one run of adjacent elements of A.
void multiply_by_codes(const register_tile *tile, const code_panel *panel, range depth);
