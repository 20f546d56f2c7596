"""One call of a torch function, and the facts about operators that every transform needs."""
