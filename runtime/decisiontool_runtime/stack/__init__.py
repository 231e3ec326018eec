"""The models that the learner `auto` trains, and the features that they read."""
