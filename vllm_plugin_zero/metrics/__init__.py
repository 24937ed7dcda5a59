"""`LLM.get_mlu_metrics()`, and the plugin's Prometheus metrics.

Workers log raw steps (`tracer`). The `LLM`'s process fetches them later
(`recorder`), and turns them into figures (`iteration`) and output (`report`).
"""
