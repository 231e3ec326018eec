"""Chains every change to a log as an event, and checks the tables against the events."""
