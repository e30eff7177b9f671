"""The intermediate representation: expressions, the statement graph, its builders, its interpreter and its printer."""
