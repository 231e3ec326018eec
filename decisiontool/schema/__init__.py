"""Defines the types that every layer shares: questions, states, records, requests and answers."""
