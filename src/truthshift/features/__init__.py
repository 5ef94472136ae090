"""One package for each feature.

Its `command` module has `COMMANDS`. One that writes a run directory also has a `job` module, a public function in
`api`, and `RESULT_TYPE` in `result`.
"""

#: Package -> the public function that runs its job, if it has one. In the order of `--help`.
FEATURES = {
    "check": "check_answers",
    "audit": "audit",
    "geometry": "geometry",
    "probe": "probe",
    "causal": "causal",
    "steering": None,
    "evaluate": "evaluate",
}
