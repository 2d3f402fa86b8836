"""`python class_archive.py FILE` saves the classes that Spark loads. With them a JVM starts in half the time."""

import sys
import tempfile

from pyspark.sql import SparkSession

if __name__ == "__main__":
    options = f"-XX:TieredStopAtLevel=1 -Xlog:disable -XX:ArchiveClassesAtExit={sys.argv[1]}"
    conf = {
        "spark.driver.extraJavaOptions": options,
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    spark = SparkSession.builder.master("local[2]").config(map=conf).getOrCreate()
    spark.range(10).repartition(2).mapInArrow(lambda batches: batches, "id long", barrier=True).toArrow()
    spark.sparkContext.parallelize([1]).collect()
    with tempfile.TemporaryDirectory() as folder:
        spark.range(10).selectExpr("id % 2 as key", "array(id / 2) as x").write.parquet(f"{folder}/table")
        spark.read.parquet(f"{folder}/table").groupBy("key").count().orderBy("key").collect()
    jvm = spark.sparkContext._gateway.proc
    spark.stop()
    jvm.stdin.close()  # Which makes it exit.
    jvm.wait()
