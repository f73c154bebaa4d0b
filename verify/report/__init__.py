"""A verdict as text, JSON, LaTeX, HTML or SMT-LIB. No verdict depends on this."""
