class Error(Exception):
    pass


class Machine:
    """The imagined IPUs, and what tests may see and do there."""

    def __init__(self):
        self.ipus = 16
        self.holders = {}  # the attached executable of each instance; there is never room for two
        self.compiled = []
        self.loaders = []
        self.calls = []  # (inputs, the first group's rate) for each training call
        self.sabotage = lambda inputs: None  # or "loss", or "gradient", for what is to become NaN
        self.weight_transfers = 0
        self.compiler_error = None


machine = Machine()
