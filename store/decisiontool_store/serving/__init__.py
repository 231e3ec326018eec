"""Stores what is live and what was decided: policies, promotions and the audit chain."""
