"""Tools that show what a graph is and does: tables, drawings, profiles and the search for NaN."""
