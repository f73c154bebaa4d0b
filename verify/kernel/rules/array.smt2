; A placement delivery array. Row, Column and Label are sorts of any size, and each cell has a
; `star` or else a `label`. A column maps the rows in which it has a star, and needs the others.

(define-fun maps ((k Column) (i Row)) Bool (star (cell i k)))
(define-fun labelled ((c Cell) (s Label)) Bool (and (not (star c)) (= (label c) s)))

; The array is valid if this holds of any two cells. It also keeps the cells of one label in
; different rows and columns. Columns may have unequal numbers of stars.
(define-fun valid ((c Cell) (d Cell)) Bool
  (=> (and (distinct c d) (not (star c)) (labelled d (label c))) (maps (column d) (row c))))
