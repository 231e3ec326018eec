"""Turns a parsed request into a record, and its prediction into a reply."""
