"""Detached jobs on Spark Connect, and as a classic application of their own."""

import pytest
from helpers.detached import GATE, open_gate, reach, restart, terminal
from helpers.sparks import Daemon, classic_kernel, connect_kernel
from helpers.support import marked_processes, wait_until

pytestmark = [pytest.mark.spark, pytest.mark.long]


@pytest.mark.connect
def test_on_connect_data_and_tables_outlive_the_session(tmp_path, connect_server):
    with connect_kernel(tmp_path, connect_server.url) as kernel:
        kernel.run(GATE)
        kernel.run("""
            spark.createDataFrame([(n,) for n in range(100)], "id long").createTempView("numbers")
            rows = spark.sql("select id from numbers")
        """)
        results = "--gather total --out-table few --out-table many=table"
        kernel.run(f"""
            %%torch_distribute -n 2 --detach --name night --data rows --restarts 1 --background {results}
            gate("a")
            assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"  # So the query runs again, with the kernel gone.
            total = 0
            for batch in rows.loader(10, pad=True):
                total += int(batch["id"][batch["_valid"]].sum())
                for table in (few, many):
                    table.write({{"double": 2 * batch["id"]}}, batch["_valid"])
        """)
        assert kernel.value("[each.name for each in spark.catalog.listTables()]") == ["numbers"]
        reach(kernel, "a")
        kernel.run("spark.stop()")
        restart(kernel, kill=True)
        open_gate(kernel, "a")
        reply = kernel.fail("job = %torch_attach night\njob.result()", "DistributeError")
        assert ("there is no SparkSession" in reply.message, kernel.value("sum(total)")) == (True, 4950)
        assert (tmp_path / "table/_SUCCESS").exists()
        kernel.run(
            f"import pyspark.sql; spark = pyspark.sql.SparkSession.builder.remote({connect_server.url!r}).create()"
        )
        kernel.run("%torch_attach night")
        doubles = list(range(0, 200, 2))
        assert kernel.value("[sorted(row[0] for row in each.collect()) for each in (few, many)]") == [doubles] * 2
        kernel.assert_no_job_is_left(30, connect_server.marker)


def test_on_classic_spark_ranks_are_an_application_of_their_own(tmp_path):
    with classic_kernel(tmp_path, "local[2]", {"spark.executorEnv.FROM_CONF": "a=b\\ é"}) as kernel:
        kernel.run("rows = spark.range(4)")
        assert "ParquetData" in kernel.fail("%%torch_distribute --detach --data rows\npass", "LaunchError").message
        kernel.run("%%torch_distribute -n 1:4 --on big --detach\nimport os\nseen = os.environ['FROM_CONF'], rank")
        assert kernel.value("rows.count()") == 4  # The ranks hold none of this session's slots.
        wait_until(lambda: "big: 2 ranks" in terminal(kernel, "list"))
        restart(kernel)
        assert not any("FROM_CONF" in str(each.cmdline()) for each in marked_processes(kernel.marker))
        kernel.run("%%torch_distribute --on big --gather seen\npass")
        assert kernel.value("seen") == [("a=b\\ é", 0), ("a=b\\ é", 1)]
        kernel.run("%torch_ranks stop big")
        kernel.assert_no_job_is_left(30)


@pytest.mark.repeat(True)
@pytest.mark.parametrize("has_room", [False, True])
def test_on_a_standalone_cluster_the_notebook_must_leave_cores(tmp_path, has_room):
    def daemon(kind, *arguments, ready):
        name = f"org.apache.spark.deploy.{kind.lower()}.{kind}"
        return Daemon(tmp_path, ["spark-class", name, "--host", "127.0.0.1", "--webui-port", "0", *arguments], ready)

    with daemon("Master", "--port", "0", ready=r"Starting Spark master at (spark://\S+)") as master:
        url = master.wait()[1]
        if not has_room:
            with classic_kernel(tmp_path, url) as kernel:
                assert "takes every core" in kernel.fail("%%torch_distribute --detach\npass", "LaunchError").message
                assert "takes every core" in kernel.run("%torch_doctor --detach").text
            return
        with daemon("Worker", "--cores", "2", "--work-dir", str(tmp_path), url, ready="registered") as worker:
            worker.wait()
            with classic_kernel(tmp_path, url, {"spark.cores.max": "1"}) as kernel:
                reply = kernel.fail("%%torch_distribute -n 2 --detach\npass", "LaunchError")
                assert "has 1 for a second application" in reply.message
                kernel.run("%%torch_distribute -n 1 --detach --out done\ndone = True")
                assert kernel.value("done")
                kernel.assert_no_job_is_left(30, worker.marker)
