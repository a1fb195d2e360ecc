"""The rates of the cost model, in nanoseconds for a call, a multiplication, a weight and a value.

`python -m tools.fit_costs` prints this table. It is from one core of an AMD EPYC with AVX-512 VNNI, where an
int8 product takes about a quarter of the time of a float one. That lies between CPUs with AVX2 alone, where
it takes half, and those with AMX. Only the ratios count, and every machine plans with the same table.
"""

from nnexport.precision.plan import Counts, Rates

RATES: Rates = {
    "blockwise linear": Counts(220, 0.0064, 0.0023, 0.5),
    "blockwise recurrence": Counts(5600, 0.0066, 0, 2.3),
    "border": Counts(2800, 0, 0, 0.54),
    "dynamic linear": Counts(4100, 0.0035, 0.0054, 0.39),
    "dynamic recurrence": Counts(9900, 0.0035, 0.0082, 1.2),
    "float 1d convolution": Counts(2000, 0.0097, 0, 0.22),
    "float convolution": Counts(1400, 0.0088, 0, 0.047),
    "float depthwise 1d convolution": Counts(1500, 0.13, 5, 0),
    "float depthwise convolution": Counts(1000, 0.0094, 0.41, 0.059),
    "float first convolution": Counts(3000, 0.0094, 0.072, 0),
    "float grouped convolution": Counts(0, 0.0085, 0.48, 0.47),
    "float linear": Counts(0, 0.0097, 0.034, 0),
    "float operation": Counts(780, 0, 0, 0.064),
    "float recurrence": Counts(210, 0.0097, 0.029, 0.42),
    "int8 operation": Counts(830, 0, 0, 0.25),
    "other": Counts(2000, 0.021, 0, 0.25),
    "static 1d convolution": Counts(4700, 0.0023, 0.015, 0.18),
    "static convolution": Counts(4600, 0.0023, 0, 0.13),
    "static depthwise 1d convolution": Counts(3800, 0.0023, 0, 0.27),
    "static depthwise convolution": Counts(5900, 0.012, 0, 0.072),
    "static first convolution": Counts(9800, 0.0023, 0.016, 0.28),
    "static grouped convolution": Counts(7600, 0.0085, 0, 0.8),
    "static linear": Counts(2500, 0.0031, 0.0099, 0.16),
}
