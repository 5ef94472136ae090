"""The forms in which a researcher has vectors and interventions at hand."""

import pytest
import tiny
import torch

import truthshift
from truthshift import Intervention, OptionError

VECTORS = torch.arange(8.0).view(2, 4)


def test_a_list_of_tensors_or_a_reversed_array_equals_the_matrix():
    expected = Intervention.project_out(1, VECTORS).compute_digest()
    for directions in (list(VECTORS.clone().requires_grad_()), VECTORS.flip(0).numpy()[::-1]):
        assert Intervention.project_out(1, directions).compute_digest() == expected


def test_sum_combines_interventions_in_order():
    first, second = (Intervention.add_vector(layer, vector) for layer, vector in enumerate(VECTORS, 1))
    assert sum([first, second]).compute_digest() == (first + second).compute_digest()
    with pytest.raises(TypeError):
        1 + first
    with pytest.raises(OptionError, match="each layer"):
        Intervention.add_vector([1, 2], VECTORS)


def test_an_intervention_passed_as_steering_is_refused_with_the_alternative(lm):
    with pytest.raises(OptionError, match=r"intervention\.apply\(lm\)"):
        truthshift.geometry(lm, tiny.create_claims(), steering=Intervention.add_vector(1, VECTORS[0]))
