"""The warm process, which imports torch once and forks an agent for each job, and its scouts.

May import every folder of the runtime but `spark_task`.
"""
