"""Looking at running rounds from outside: their stacks, their time limits and the debugger."""
