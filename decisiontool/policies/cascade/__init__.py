"""Fits and monitors the promises of a cascade, in which a language model answers deferred cases."""
