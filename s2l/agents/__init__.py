"""The learning algorithms, as pure functions of a state, a batch and its noise.

In shapes, K counts discounts, T time steps, B the batch, O observation dimensions and A action dimensions.
"""
