"""Each family's seeded inputs: small samples for the kit, and workloads for `opdeck bench`."""
