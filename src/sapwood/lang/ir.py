"""SGLang's names for the language's classes."""

from sapwood.lang.expressions import Concat as SglExprList
from sapwood.lang.expressions import Expr as SglExpr
from sapwood.lang.expressions import Gen as SglGen
from sapwood.lang.expressions import Placeholder as SglArgument
from sapwood.lang.expressions import RoleBegin as SglRoleBegin
from sapwood.lang.expressions import RoleEnd as SglRoleEnd
from sapwood.lang.expressions import Select as SglSelect
from sapwood.lang.expressions import Text as SglConstantText
from sapwood.lang.program import Program as SglFunction
from sapwood.lang.sampling import DTYPES
from sapwood.lang.sampling import GenOptions as SglSamplingParams

__all__ = [
    "REGEX_BOOL",
    "REGEX_FLOAT",
    "REGEX_INT",
    "REGEX_STR",
    "SglArgument",
    "SglConstantText",
    "SglExpr",
    "SglExprList",
    "SglFunction",
    "SglGen",
    "SglRoleBegin",
    "SglRoleEnd",
    "SglSamplingParams",
    "SglSelect",
]

REGEX_INT, REGEX_FLOAT, REGEX_BOOL, REGEX_STR = (
    DTYPES[name][0] for name in ("int", "float", "bool", "str")
)
