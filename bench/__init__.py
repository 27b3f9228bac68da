"""The benchmarks behind docs/performance.md. Run one from the checkout, as in `python -m bench.race`.

They share `work.py` (what is sent), `ends.py` (the load and the provider), `processes.py` (what is measured)
and `proxy.py` (the gateway's config). A shared machine's speed drifts, so each compares things in one run.
"""
