"""Class names that HTML, spreadsheets, LaTeX, Markdown or a terminal would interpret if unescaped."""

SPECIAL_NAMES = ["<script>x</script>", "=1+1", "a_b & 5%", "$\\frac$ | *c*", "\x1b[31m猫"]
