"""From records to metrics, statistics, tables and figures. Imports no JAX."""
