"""Figures, LaTeX tables, methods text and the HTML report."""
