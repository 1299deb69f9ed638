"""The figures: each table's drawn with matplotlib, and each cell's as small charts that the page draws itself."""
