import re

import tensorflow as tf

import dynamic_embedding as de


def test_autograph_rewrites_a_users_function_but_not_the_library(capsys):
    variable, optimizer = de.Variable(evict="lru"), de.DynamicEmbeddingOptimizer("sgd")

    @tf.function
    def users_step(ids):
        with tf.GradientTape() as tape:
            loss = variable(ids)[0] + de.embedding_lookup(variable, ids)[0] / de.size()
        optimizer.apply(tape.gradient(loss, variable.trainable_weights), variable.trainable_weights)
        variable.upsert(ids + 1, variable.lookup(ids))
        if variable.size() > 1:
            variable.restrict(1)

    tf.autograph.set_verbosity(1, alsologtostdout=True)
    try:
        users_step(tf.constant([4]))
    finally:
        tf.autograph.set_verbosity(0)
    rewritten = re.findall(r"<function (\S+) at \w+> is not cached", capsys.readouterr().out)
    assert [name.split(".")[-1] for name in rewritten] == ["users_step"] and variable.size() == 1
