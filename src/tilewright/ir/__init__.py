"""The intermediate representation: immutable typed nodes, and what can be done with them without analysis."""
