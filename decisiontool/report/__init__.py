"""Presents results to people and programs.

`pages` turns a result into blocks (tables, charts and paragraphs), and `render` writes those blocks
in a format such as terminal text, Markdown or HTML.
"""
