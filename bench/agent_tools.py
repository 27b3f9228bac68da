"""The agent that `turns.py` gives every framework: three tools, its instructions, a question and the answer.

The gateway imports a copy of this file from beside its config, so it imports nothing from `bench`.
"""


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Sunny in {city}."


def population(city: str) -> str:
    """How many people live in a city."""
    return f"Many live in {city}."


def time_zone(city: str) -> str:
    """A city's time zone."""
    return f"{city} is on CET."


TOOLS = (weather, population, time_zone)
INSTRUCTIONS = "Answer questions about cities. Use your tools."
QUESTION = "Tell me about Oslo."
ANSWER = "Oslo is sunny, populous and on CET."
