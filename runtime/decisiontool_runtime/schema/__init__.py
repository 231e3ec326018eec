"""The types of requests, questions, records and answers."""
