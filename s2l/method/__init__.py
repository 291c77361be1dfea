"""The paper's method: transfer rules, chains of learners, value targets and theory. It needs no emulator."""
