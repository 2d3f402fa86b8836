"""Cells that fit a Spark ML pipeline with a torch stage, for tests here and on the platforms' packages."""

# A row's label depends on its colour and its size together, so the model needs both its embedding and its vector.
DEFINE = """
import torch
from torch import nn
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import *
from pyspark.ml.feature import StringIndexer, VectorAssembler
from spark_torch_magic.ml import TorchEstimator, TorchModel
import own_layers
SCALE = 4.0
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.colours, self.dense = nn.Embedding(3, 2), own_layers.Doubling(2, 2)
    def forward(self, colour, features):
        return self.colours(colour) + self.dense(features) * SCALE
def train(shard, lr, epochs=20):
    wrapped = nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.Adam(wrapped.parameters(), lr)
    for _ in range(epochs):
        for batch in shard.loader(64, ["colour", "features", "label"]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(wrapped(batch["colour"], batch["features"]), batch["label"]).backward()
            optimizer.step()
    return wrapped
estimator = TorchEstimator(
    train=train, inputs=["colour", "features"], params={"lr": 0.05}, numProcesses=2, seed=0, task="classification",
    dtypes={"colour": torch.int64, "label": torch.int64},
)
pipeline = Pipeline(stages=[
    StringIndexer(inputCols=["shade", "kind"], outputCols=["colour", "label"]),
    VectorAssembler(inputCols=["size", "noise"], outputCol="features"),
    estimator,
])
"""
ROWS = """
rows = spark.range(0, 240, 1, 2).selectExpr(
    "id", "element_at(array('red', 'green', 'blue'), int(id % 3 + 1)) as shade", "id / 120 - 1 as size",
    "sin(id) as noise", "if(id / 120 - 1 > (id % 3 - 1) / 2, 'large', 'small') as kind"
)
def chances(stage): return [row.probability[1].item() for row in stage.transform(rows).orderBy("id").collect()]
"""
OWN_LAYERS = "import torch\nclass Doubling(torch.nn.Linear):\n    def forward(self, x): return 2 * super().forward(x)\n"


def define_pipeline(kernel):
    (kernel.folder / "own_layers.py").write_text(OWN_LAYERS)
    kernel.run(DEFINE + ROWS)
