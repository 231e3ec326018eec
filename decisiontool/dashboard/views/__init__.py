"""Defines the dashboard's tabs, one in each module."""
