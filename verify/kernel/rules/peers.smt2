; Columns that send to each other, the same for each of a column's functions. A label's `count`
; cells have a `rank` from 0, and `holder` is a column with a star in a row.

(define-fun alone ((c Cell)) Bool (= (count (label c)) 1))

; The value of a cell is cut in one part for each other cell of its label.
(define-fun parts ((c Cell)) Int (ite (alone c) 1 (- (count (label c)) 1)))

; Each labelled cell t has a message. Its column sends it, unless no other cell has that label.
(define-fun sender ((t Cell)) Column (ite (alone t) (holder (row t)) (column t)))

; The message is the XOR of one part for each cell that it carries, and goes to those cells' columns.
(define-fun carries ((t Cell) (c Cell)) Bool
  (and (not (star t)) (labelled c (label t)) (or (alone t) (distinct t c))))
(define-fun part ((t Cell) (c Cell)) Int (ite (> (rank t) (rank c)) (- (rank t) 1) (rank t)))
