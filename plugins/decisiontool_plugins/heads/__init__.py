"""The bundled heads, which are entry points of `decisiontool.heads`, and the code they share."""
