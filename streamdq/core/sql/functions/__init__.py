"""Every function and operator, each declared once with its signatures, kernels and help text."""

from streamdq.core.sql.functions import arithmetic, casts, logic, numbers, text, times

FUNCTIONS_BY_CATEGORY = {
    "Numbers": (*arithmetic.FUNCTIONS, *numbers.FUNCTIONS),
    "Text": text.FUNCTIONS,
    "Times": times.FUNCTIONS,
    "Any type": (*casts.FUNCTIONS, *logic.FUNCTIONS),
}
FUNCTIONS_BY_NAME = {
    name: function
    for functions in FUNCTIONS_BY_CATEGORY.values()
    for function in functions
    for name in function.names.split()
}
