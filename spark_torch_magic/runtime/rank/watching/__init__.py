"""What a rank observes of its own work, for checks and profiles.

It only reads: it starts no collective, draws no random number, and runs none of the user's code. May import what `rank`
may.
"""
