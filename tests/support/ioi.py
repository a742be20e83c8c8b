"""The published account of IOI in GPT-2 small (Wang et al. 2022). For scoring alone: no scientist is shown it."""

MODEL = "openai-community/gpt2"
CLASSES = {
    "previous token": ["2.2", "4.11"],
    "duplicate token": ["0.1", "0.10", "3.0"],
    "induction": ["5.5", "5.8", "5.9", "6.9"],
    "S-inhibition": ["7.3", "7.9", "8.6", "8.10"],
    "name mover": ["9.6", "9.9", "10.0"],
    "negative name mover": ["10.7", "11.10"],
    "backup name mover": ["9.0", "9.7", "10.1", "10.2", "10.6", "10.10", "11.2", "11.9"],
}
CIRCUIT = [head for heads in CLASSES.values() for head in heads]
HEADS = [f"{layer}.{head}" for layer in range(12) for head in range(12)]

NAMES = '''\
def is_name(token):
    return token[:1] == " " and token[1:2].isupper()

def names(tokens):
    """The two names that "and" joins, one of which comes again, and then that one."""
    for at in range(len(tokens) - 2, 0, -1):
        pair = [tokens[at - 1], tokens[at + 1]]
        again = [token for token in tokens[at + 2 :] if token in pair]
        if tokens[at] == " and" and all(map(is_name, pair)) and again:
            return pair + again[:1]

'''
BY_SLOT = f"""{NAMES}\
def repeated_slot(tokens, prompt):
    return 0 if names(tokens)[0] == names(tokens)[2] else 1

def predict(tokens, prompt):
    return names(tokens)[1 - repeated_slot(tokens, prompt)]
"""
BY_NAME = f"""{NAMES}\
def repeated_name(tokens, prompt):
    return names(tokens)[2]

def predict(tokens, prompt):
    return next(name for name in names(tokens) if name != repeated_name(tokens, prompt))
"""
