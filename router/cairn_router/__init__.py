"""The endpoint: it recognises each turn's conversation, places the turn, and relays the reply."""
