"""The bundled learners, which are entry points of `decisiontool.learners`.

In their formulas, p is the head's distribution over the options, q is its probability of the logged
action, and r is the logged outcome: 1 for right and 0 for wrong.
"""
